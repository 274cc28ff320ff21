"""/v1/responses: OpenAI's protocol for agents, without what needs the server to keep state."""
