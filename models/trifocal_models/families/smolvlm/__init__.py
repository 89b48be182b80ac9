"""SmolVLM2: Idefics3 with video, whose frames are one tile each, after their times in words."""
