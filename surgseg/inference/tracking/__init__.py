"""The components of a `Tracker`: its base class, its memory bank and its keyframe encoder."""
