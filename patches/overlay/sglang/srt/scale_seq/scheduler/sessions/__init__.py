"""Sessions, in which a turn sends only what is new. A streaming one keeps its KV between turns."""
