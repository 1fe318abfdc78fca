"""What the scheduler needs for a pool of wide slots, which is often full, and for chunks that are n
times the work.
"""
