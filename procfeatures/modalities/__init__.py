"""Text, images, audio and video, each put in the form that the processor expects."""
