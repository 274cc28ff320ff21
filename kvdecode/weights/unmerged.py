def read_unmerged(adapter, base): raise NotImplementedError
