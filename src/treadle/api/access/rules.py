"""What each RPC and route demands of its caller."""

from dataclasses import dataclass
from typing import Literal

from google.protobuf.descriptor import MethodDescriptor

from treadle._proto.treadle.v1 import options_pb2 as pb
from treadle.core.identity import Role

ROLES: dict[int, Role] = {
    pb.ROLE_CALLER: "caller",
    pb.ROLE_APPROVER: "approver",
    pb.ROLE_OPERATOR: "operator",
}


@dataclass(frozen=True)
class Rule:
    action: str  # its name in errors and in the audit log
    role: Role | Literal["anyone", "nobody"]
    is_audited: bool = False
    is_endless: bool = False
    takes_admin_token: bool = False


def options_of(method: MethodDescriptor) -> pb.Rule:
    options: pb.Rule = method.GetOptions().Extensions[pb.rule]
    return options


def rule_of(method: MethodDescriptor) -> Rule:
    options, is_admin = options_of(method), method.containing_service.name == "AdminService"
    role = ROLES.get(options.role) or "nobody"
    return Rule(method.name, role, options.audited, options.endless, is_admin)


def role_number(role: Role) -> pb.Role.ValueType:
    return pb.Role.Value(f"ROLE_{role.upper()}")
