"""ALOHA: two arms that pass a cube or insert a peg."""
