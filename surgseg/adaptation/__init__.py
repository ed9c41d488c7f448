"""Self-training of a real-time model for one scene, from videos and a few prompts."""

from surgseg.adaptation.job import Adaptation, adapt

__all__ = ["Adaptation", "adapt"]
