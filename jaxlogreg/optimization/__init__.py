"""A model on rows: passes, scaling, curvature, the plan and the proof."""
