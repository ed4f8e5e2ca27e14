"""Task memory: tool outputs kept off the prompt, and the tools that work with them."""
