"""A model that answers, calls the tool and extracts, each as a test tells it to."""

import json
from contextlib import asynccontextmanager

from support import agent_file, caller, open_store, weave

from treadle._proto.loom.v1 import graph_memory_pb2
from treadle._proto.treadle.v1 import memories_pb2
from treadle.testing import ScriptedModel, Server, call, eventually


def remembering(name, **keys):
    return {f"agents/{name}.yaml": agent_file(name, memory={"graph_memory": keys})}


PROJECT = {
    **remembering("default"),
    **remembering("other", include_profile=False),
    **remembering("patient", conversation_extraction_cadence=3, extraction_cadence=2),
    **remembering("frugal", max_context_tokens=120, enable_extraction=False),
    "agents/manual.yaml": agent_file("manual", tools={"builtin": ["graph_memory"]}),
    "agents/plain.yaml": agent_file("plain"),
    "treadle.yaml": "server: {allow_time_override: true}\n"
    "storage: {retention: {keep_deleted_days: 7}}\nembedding: {provider: openai}",
}


def noting(material):
    """Each message that starts with "Note: " is a fact, and "Now: " replaces all that are known."""
    found = []
    for each in material["messages"]:
        verb, _, fact = each["text"].partition(": ")
        if verb in ("Note", "Now"):
            place = fact.split()[-1]
            found.append(
                {
                    "content": fact,
                    "message": each["message"],
                    "quote": fact,
                    "entities": [{"name": place, "type": "place"}],
                    "relations": [{"source": "user", "relation": "is in", "target": place}],
                    "supersedes": [known["id"] for known in material["known"] if verb == "Now"],
                }
            )
    return json.dumps({"memories": found})


class Mind:
    def __init__(self, server, model):
        self.server, self.model = server, model
        self.extractor, self.materials, self.requests = noting, [], []
        self.is_on_postgres = "TREADLE_DATABASE" in server.env
        self.has_vectors = server.env.get("TREADLE_STORAGE_POSTGRES_SEARCH_INDEXES") != "false"
        model.otherwise = self._answer

    def _answer(self, request):
        if "long-term memory" in request.system:
            self.materials.append(json.loads(request.texts[0]))
            return self.extractor(self.materials[-1])
        self.requests.append(request)
        last = request.messages[-1]
        if last["role"] == "tool":
            return last["content"]
        question = next(text for text in reversed(request.texts) if not text.startswith("["))
        return call("graph_memory", question) if question.startswith("{") else "OK."

    async def say(self, user, text, session="", agent="", **fields):
        """Returns what the model was briefed with."""
        await weave(self.server, text, user=user, session_id=session, agent_id=agent, **fields)
        last = self.requests[-1].texts[-1]
        return last if last.startswith("[") else ""

    async def tell(self, user, *arguments, **fields):
        briefing = await self.say(user, *arguments, **fields)
        await eventually(lambda: not self.unread(user))
        return briefing

    async def use(self, user, action, session="", agent="manual", **arguments):
        text = json.dumps({"action": action, **arguments})
        return (await weave(self.server, text, user=user, session_id=session, agent_id=agent)).text

    async def memories(self, user, agent="", **fields):
        request = memories_pb2.ListMemoriesRequest(agent=agent, **fields)
        reply = await self.server.client.memories.ListMemories(request, metadata=caller(user))
        return list(reply.memories)

    async def facts(self, user, agent=""):
        return [each.content for each in await self.memories(user, agent)]

    async def rpc(self, user, name, /, **fields):
        client, is_ours = self.server.client, hasattr(memories_pb2, f"{name}Request")
        stub, pb = (client.memories, memories_pb2) if is_ours else (client.graph, graph_memory_pb2)
        request = getattr(pb, f"{name}Request")(**fields)
        return await getattr(stub, name)(request, metadata=caller(user))

    def unread(self, user):
        return self.sql("SELECT tries FROM unread_messages WHERE owner = ?", user)

    def sql(self, statement, *values):
        if self.is_on_postgres:
            from replica_support import query

            return query(self.server, statement.replace("?", "%s"), *values)
        with open_store(self.server) as database:
            return database.execute(statement, values).fetchall()


@asynccontextmanager
async def minded(folder, files=PROJECT):
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder)
        for path, content in files.items():
            server.write(path, content)
        async with server:
            yield Mind(server, model)
