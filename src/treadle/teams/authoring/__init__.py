"""Agents that write agents: the tool `agent_management`."""
