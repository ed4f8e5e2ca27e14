"""The MCP server, which offers the notes and the conversations to any MCP client."""
