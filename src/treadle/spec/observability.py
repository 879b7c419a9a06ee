"""What is exported to OpenTelemetry."""

from treadle.spec.fields import Spec


class ServerObservabilitySpec(Spec):
    pass


class ObservabilitySpec(Spec):
    pass
