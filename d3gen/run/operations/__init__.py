"""Operations on a run directory that need no model."""
