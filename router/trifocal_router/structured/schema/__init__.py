"""JSON schemas as pydantic, zod and OpenAPI write them, put in the terms that llguidance enforces."""
