"""Score a model on labelled images, through the pipeline that serves it."""
