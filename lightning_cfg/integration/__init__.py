"""Every use of Lightning's private attributes, and the state that the callbacks of a Trainer share."""
