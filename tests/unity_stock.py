"""Unity's own Python client, changed in one thing: it listens on a free loopback port and not on every interface."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from sb3_arena.envs.unity import import_mlagents


def open_stock_env(build, seed=0):
    import_mlagents()
    from mlagents_envs import rpc_communicator as rpc
    from mlagents_envs.environment import UnityEnvironment

    class LoopbackCommunicator(rpc.RpcCommunicator):
        def create_server(self):
            self.server = grpc.server(ThreadPoolExecutor(10))
            self.unity_to_external = rpc.UnityToExternalServicerImplementation()
            rpc.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
            self.port = self.server.add_insecure_port("127.0.0.1:0")
            self.server.start()
            self.is_open = True

    class LoopbackEnvironment(UnityEnvironment):
        def _get_communicator(self, *arguments):
            communicator = LoopbackCommunicator(*arguments)
            self._port = communicator.port
            return communicator

    return LoopbackEnvironment(str(build), seed=seed)
