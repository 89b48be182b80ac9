"""The reply's fields, in both dialects, that say at what size the model saw each image and video."""

from trifocal_router.api.fields import Json
from trifocal_router.intake.pieces import Prompt


def media_sizes(prompt: Prompt) -> Json:
    """Return `image_sizes` and `video_sizes`, each only if the prompt has such media."""
    return {
        f"{kind}_sizes": [size._asdict() if size else None for size in sizes]
        for kind, sizes in prompt.media_sizes.items()
    }
