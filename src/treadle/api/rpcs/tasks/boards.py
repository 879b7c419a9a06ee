"""The RPCs of TaskService that are about a whole board."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice
from typing import cast

from treadle._proto.loom.v1 import task_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call, page_of, page_size, require_not_negative
from treadle.api.rpcs.tasks import messages
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.scene import Visit
from treadle.knowledge.tasks.board import board_keys, home_of
from treadle.knowledge.tasks.keeper import TaskKeeper
from treadle.knowledge.tasks.planning import Goal, plan
from treadle.knowledge.tasks.wording import Overview, overview
from treadle.runtime.engine import Engine
from treadle.spec.tasks import DEEPEST, Strategy
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import Wanted, id_of

_MOST_BLOCKED, _MOST_BLOCKERS, _MOST_IN_CONTEXT = 500, 50, 10


class BoardRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.knowledge.keeper(TaskKeeper).store

    async def CreateBoard(
        self, request: pb.CreateBoardRequest, call: Call
    ) -> pb.CreateBoardResponse:
        board = messages.board_in(request.board, call)
        made = await self._store.write(call.owner, lambda editing: editing.add_board(board))
        return pb.CreateBoardResponse(board=messages.board_message(made, {}))

    async def GetBoard(self, request: pb.GetBoardRequest, call: Call) -> pb.GetBoardResponse:
        def get(reading: Reading) -> pb.GetBoardResponse:
            board, lanes = reading.board(request.board_id), reading.lanes(request.board_id)
            return pb.GetBoardResponse(
                board=messages.board_message(board, lanes), stats=messages.stats_message(lanes)
            )

        return await self._store.read(call.owner, get)

    async def ListBoards(self, request: pb.ListBoardsRequest, call: Call) -> pb.ListBoardsResponse:
        def every(reading: Reading) -> pb.ListBoardsResponse:  # their limits keep it in one reply
            return pb.ListBoardsResponse(
                boards=[messages.board_message(b, {}) for b in reading.boards()]
            )

        return await self._store.read(call.owner, every)

    async def GetReadyFront(
        self, request: pb.GetReadyFrontRequest, call: Call
    ) -> pb.GetReadyFrontResponse:
        require_not_negative(max_results=request.max_results)
        agent, least = (
            await self._agent(call, request.agent_id),
            messages.word(request, "min_priority"),
        )

        def front(reading: Reading) -> pb.GetReadyFrontResponse:
            board = reading.board(request.board_id).id
            wanted = Wanted(board, "open", at_least=least, free_for=agent)
            tasks = reading.page(wanted, page_size(request.max_results, 0), by_urgency=True)
            return pb.GetReadyFrontResponse(
                ready_tasks=page_of(map(messages.task_message, tasks)),
                stats=messages.stats_message(reading.lanes(board)),
            )

        return await self._store.read(call.owner, front)

    async def GetBlockedTasks(
        self, request: pb.GetBlockedTasksRequest, call: Call
    ) -> pb.GetBlockedTasksResponse:
        def blocked(reading: Reading) -> tuple[pb.GetBlockedTasksResponse, int]:
            board = reading.board(request.board_id).id
            wanted, graph = Wanted(board, "blocked"), reading.graph(board)
            tasks = reading.page(wanted, _MOST_BLOCKED)
            reply = pb.GetBlockedTasksResponse(
                blocked_tasks=page_of(map(messages.task_message, tasks))
            )
            for task in tasks[: len(reply.blocked_tasks)]:
                blockers = graph.blockers(task.number)[:_MOST_BLOCKERS]
                reply.blockers[task.id].task_ids.extend(map(id_of, blockers))
            return reply, reading.count(wanted)

        reply, total = await self._store.read(call.owner, blocked)
        if (shown := len(reply.blocked_tasks)) < total:
            call.warn(f"these are {shown} of {total} blocked tasks; ListTasks has them all")
        return reply

    async def DecomposeTask(
        self, request: pb.DecomposeTaskRequest, call: Call
    ) -> pb.DecomposeTaskResponse:
        require_not_negative(max_depth=request.max_depth)
        if request.max_depth > DEEPEST:
            call.warn(f"max_depth has no effect above {DEEPEST}")
        visit = await self._visit(call, request.agent_id)
        keys, board = board_keys(visit.spec), request.board_id
        if (parent := messages.optional_number(request.parent_task_id)) and not board:
            board = await self._store.read(call.owner, lambda reading: reading.task(parent).board)
        goal = Goal(
            request.goal,
            board or home_of(visit.spec),
            cast(Strategy, messages.word(request, "strategy") or keys.strategy),
            request.max_depth or keys.max_depth,
            request.context,
            parent,
        )
        planned = await plan(self._store, visit, goal)

        def add(editing: Editing) -> pb.DecomposeTaskResponse:
            tasks = planned.add(editing)
            links = (link for task in tasks for link in editing.links_from(task.number))
            return pb.DecomposeTaskResponse(
                tasks=map(messages.task_message, tasks),
                dependencies=map(messages.link_message, links),
                reasoning=planned.reasoning,
                board=messages.board_message(editing.board(goal.board), editing.lanes(goal.board)),
            )

        return await self._store.write(call.owner, add, visit.spec.name)

    async def GetTaskContext(self, request: pb.GetTaskContextRequest, call: Call) -> pb.TaskContext:
        require_not_negative(max_tokens=request.max_tokens)
        agent = (await self._visit(call, request.agent_id)).spec

        def context(reading: Reading) -> tuple[pb.TaskContext, Overview]:
            home = home_of(agent)
            board = home if request.board_id in ("", home) else reading.board(request.board_id).id
            seen, graph = overview(reading, board, agent.name), reading.graph(board)
            mine = {task.number for task in seen.mine}
            ahead = sorted({other for each in mine for other in graph.blockers(each)})
            behind = (n for n in seen.lanes["blocked"] if mine.intersection(graph.blockers(n)))
            return pb.TaskContext(
                current_tasks=map(messages.task_message, seen.mine),
                ready_tasks=map(messages.task_message, seen.ready),
                blocked_by_me=map(
                    messages.task_message, reading.those(islice(behind, _MOST_IN_CONTEXT))
                ),
                blocking_me=map(messages.task_message, reading.those(ahead[:_MOST_IN_CONTEXT])),
                stats=messages.stats_message(seen.lanes),
            ), seen

        reply, seen = await self._store.read(call.owner, context)
        budget = request.max_tokens or board_keys(agent).context_budget_tokens
        reply.board_summary = await in_daemon_thread(lambda: seen.text(budget))
        return reply

    async def StreamTaskUpdates(
        self, request: pb.StreamTaskUpdatesRequest, call: Call
    ) -> AsyncGenerator[pb.TaskUpdate, None]:
        agent = await self._agent(call, request.agent_id)
        cursor = await self._store.read(call.owner, Reading.last_change)
        await call.begin()  # says that nothing from here on will be missed
        async with aclosing(self._store.follow(call.owner, cursor)) as changes:
            async for change, task in changes:
                if request.board_id in ("", change.board) and agent in ("", change.agent):
                    gone = pb.Task(id=id_of(change.task), board_id=change.board)
                    yield pb.TaskUpdate(
                        task=messages.task_message(task) if task else gone,
                        action=change.action,
                        agent_id=change.agent,
                        timestamp=int(change.at),
                    )

    async def _agent(self, call: Call, reference: str) -> str:
        """Its name. Empty if the request names none."""
        if not reference:
            return ""
        return self._engine.registry.find(await agent_for(self._engine, call, reference)).name

    async def _visit(self, call: Call, reference: str) -> Visit:
        return self._engine.visits.visit(call.owner, await agent_for(self._engine, call, reference))
