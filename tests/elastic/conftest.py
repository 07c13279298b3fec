import pytest
from support.elastic import Job


@pytest.fixture
def job():
    jobs = []

    def start(size, hosts=None, env=None):
        jobs.append(Job(size, hosts, env))
        return jobs[-1]

    yield start
    for one in jobs:
        one.close()
