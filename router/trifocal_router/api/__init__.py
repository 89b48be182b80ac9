"""The HTTP routes: two dialects of one request type.

In each dialect's folder, `routes.py` reads a body, `request.py` translates it into a `Request` for the `Engine`, and
`reply.py` words the `Generation` that comes back. `responses/` is a part of OpenAI's dialect, and builds on `openai/`.
"""

import trifocal_telemetry  # noqa: F401  (it checks the variables that importing FastAPI reads)
