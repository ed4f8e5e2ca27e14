"""Small helpers that know nothing about memory: text, batches, threads and interrupts."""
