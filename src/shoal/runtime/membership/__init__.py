"""Operations that complete even if ranks of a group exit or die: agreement, shrinking and finalization."""
