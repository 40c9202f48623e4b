"""A model as a flat list of calls: read it, rewrite it, rebuild it."""
