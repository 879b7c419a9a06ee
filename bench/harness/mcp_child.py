"""An MCP server on stdio, for the soak."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("child")


@server.tool()
def echo(text: str) -> str:
    """Say it back."""
    return text


if __name__ == "__main__":
    server.run()
