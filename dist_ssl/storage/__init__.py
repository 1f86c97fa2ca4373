"""Files on disks, in buckets and at URLs, with retries and caches.

`remote.Storage` reads a user's data. `store.Store` is a folder that we write, such as a run's.
"""
