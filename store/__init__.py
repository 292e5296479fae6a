"""The DuckDB workspace: schema, locking and queries."""
