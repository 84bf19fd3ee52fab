"""The run directories, checkpoint selection and summaries behind ``PoolCheckpoint``."""
