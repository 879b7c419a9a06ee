"""One user's view of TaskService."""

import json
from itertools import count

from google.protobuf.message_factory import GetMessageClass
from support import agent_file, caller, weave

from treadle._proto.loom.v1 import task_pb2 as pb
from treadle.testing import call

_METHODS = pb.DESCRIPTOR.services_by_name["TaskService"].methods_by_name
_USERS = count(1)


def with_board(name, **keys):
    return agent_file(name, memory={"task_board": {"enabled": True, **keys}})


def status_of(task):
    return pb.TaskStatus.Name(task.status).removeprefix("TASK_STATUS_").lower()


def ids(tasks):
    return [task.id for task in tasks]


def a_plan(*tasks):
    numbered = [{"id": number, **task} for number, task in enumerate(tasks, 1)]
    return json.dumps({"reasoning": "In this order.", "tasks": numbered})


class User:
    """`user.GetTask(task_id="t1")` calls that RPC. Each User is a new one."""

    def __init__(self, server):
        self.server, self.name = server, f"user{next(_USERS)}"

    def __getattr__(self, rpc):
        request, stub = GetMessageClass(_METHODS[rpc].input_type), self.server.client.tasks
        return lambda **fields: getattr(stub, rpc)(request(**fields), metadata=caller(self.name))

    async def add(self, *titles, board="b", **fields):
        for title in titles:
            reply = await self.CreateTask(task={"title": title, "board_id": board, **fields})
        return reply.task

    def depend(self, task, other, kind="BLOCKS"):
        ends = {"from_task_id": task, "to_task_id": other}
        return self.AddDependency(dependency=ends | {"type": f"TASK_DEPENDENCY_TYPE_{kind}"})

    def move(self, task, status):
        return self.TransitionTask(task_id=task, new_status=f"TASK_STATUS_{status.upper()}")

    async def ready(self, board="b", **fields):
        return ids((await self.GetReadyFront(board_id=board, **fields)).ready_tasks)

    async def statuses(self):
        return {task.id: status_of(task) for task in (await self.ListTasks(limit=500)).tasks}

    async def say(self, text, *steps, agent="worker", session="s"):
        """Returns the model's last request."""
        self.server.model.will(*steps, "Done.")
        await weave(self.server, text, user=self.name, agent_id=agent, session_id=session)
        return self.server.model.requests[-1]

    async def use(self, action, *planned, agent="worker", session="s", **arguments):
        """Returns what the model reads."""
        step = call("task_board", {"action": action, **arguments})
        return (await self.say("Go.", step, *planned, agent=agent, session=session)).texts[-1]
