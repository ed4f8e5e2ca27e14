"""Working with chat messages: turns, tool-call repair, reasoning, images and token counts."""
