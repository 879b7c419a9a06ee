"""What the parts of teamwork have in common."""

from treadle.knowledge.faculty import Keeper
from treadle.runtime.engine import Engine


class TeamKeeper(Keeper):
    """It begins turns, so it needs the engine, which is made after the agents are."""

    engine: Engine  # set before any turn runs, and never where files are only validated

    async def serve(self) -> None:
        """Its chores, from when the open turns are taken up until the server drains."""
