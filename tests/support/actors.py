from mesh.actor import Actor, concurrent_endpoint, endpoint


class Runner(Actor):
    """Runs the functions that it is sent, as `f(self, *args)`."""

    def __init__(self, setup=None):
        self.log = []
        if setup:
            setup(self)

    @endpoint
    def run(self, function, *args):
        return function(self, *args)

    @endpoint
    async def run_async(self, function, *args):
        return await function(self, *args)

    @concurrent_endpoint
    async def run_concurrently(self, function, *args):
        return await function(self, *args)

    @endpoint
    def echo(self, value=None):
        return value


def values(future):
    return future.get(60).values()
