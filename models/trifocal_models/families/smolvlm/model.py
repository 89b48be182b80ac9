"""SmolVLM2's weights are Idefics3's, in their names too."""

from trifocal_models.families.idefics3.model import Tower, decoder_config, rename, vision_config

__all__ = ["Tower", "decoder_config", "rename", "vision_config"]
