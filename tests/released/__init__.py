"""Checks today's mesh against what each release did. A folder here holds one release's records."""
