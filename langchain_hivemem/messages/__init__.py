"""Messages as providers need them: turns, tool-call repair, reasoning, images and tokens."""
