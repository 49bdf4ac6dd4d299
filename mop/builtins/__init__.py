"""Workers that come with MOP. They run in children, on the same API as users' workers."""
