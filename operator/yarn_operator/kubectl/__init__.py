"""`kubectl yarn`. To start fast, it works on plain JSON, and imports a heavy library only where that is needed."""
