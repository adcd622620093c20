"""A run directory of which each node has its own part, for a job without a shared file system.

A *node* is the ranks that see one directory. Its lowest rank is its *leader*, which locks that
directory and answers the other ranks' requests. Each node has the files that its ranks wrote, and a
copy of every manifest and launch record.
"""
