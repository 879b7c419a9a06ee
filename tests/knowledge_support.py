"""Agents with documents, and asking the server about them."""

import json

from support import agent_file, weave

from treadle._proto.treadle.v1 import documents_pb2 as pb
from treadle.testing import call, eventually

SETTINGS = "embedding: {provider: openai, sessions: false}\nserver: {poll_seconds: 0.25}\n"
RETURNS = """---
team: Support
year: 2025
tags: [policy, money]
---
# Returns

## Refunds

A refund takes five days.

## Exchanges

Helmets are exchanged at once.
"""


class Reader:
    """One agent's documents."""

    def __init__(self, server, agent, client=None):
        self.server, self.agent = server, agent
        self.stub = (client or server.client).documents

    @classmethod
    async def made(cls, server, agent, files, knowledge=None, **spec):
        """With the files in a folder of the agent's name."""
        for path, content in files.items():
            server.write(f"{agent}/{path}", content)
        text = agent_file(agent, knowledge=knowledge or [agent], **spec)
        await server.save(f"agents/{agent}.yaml", text)
        await (reader := cls(server, agent)).indexed()
        return reader

    def status(self):
        return self.stub.GetDocumentStatus(pb.GetDocumentStatusRequest(agent=self.agent))

    async def indexed(self, force=False, stage="done"):
        async def at_stage():
            return (status := await self.status()).stage == stage and status

        await self.stub.ReindexDocuments(pb.ReindexDocumentsRequest(agent=self.agent, force=force))
        return await eventually(at_stage, 90)

    def search(self, query, **fields):
        request = pb.SearchDocumentsRequest(agent=self.agent, query=query, **fields)
        return self.stub.SearchDocuments(request)

    async def texts(self, query, **fields):
        return [each.text for each in (await self.search(query, **fields)).passages]

    async def paths(self, query, **fields):
        return sorted({each.path for each in (await self.search(query, **fields)).passages})

    async def listed(self, **fields):
        request = pb.ListDocumentsRequest(agent=self.agent, **fields)
        return {each.path: each for each in (await self.stub.ListDocuments(request)).documents}

    async def degraded(self):
        return (await self.server.agents())[self.agent].metadata.get("degraded", "")

    async def tool(self, model, *, between=(), **arguments):
        """What the model reads after calling search_documents."""
        model.will(call("search_documents", arguments), *between, "Done.")
        await weave(self.server, "Look it up.", agent_id=self.agent)
        text = model.requests[-1].texts[-1]
        return json.loads(text) if text.startswith("{") else text
