from treadle.spec.council import CouncilSpec, DebateSpec, SwarmSpec
from treadle.teams.run import Outcome, Run


async def council(run: Run, keys: CouncilSpec) -> Outcome:
    raise NotImplementedError


async def debate(run: Run, keys: DebateSpec) -> Outcome:
    raise NotImplementedError


async def swarm(run: Run, keys: SwarmSpec) -> Outcome:
    raise NotImplementedError
