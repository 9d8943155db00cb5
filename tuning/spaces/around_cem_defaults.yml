pop_size: {low: 4, high: 20, log: true}
n_top: {low: 0.1, high: 0.5, times: pop_size}
n_envs: {low: 0.3, high: 1, times: pop_size}
initial_std: {low: 0.4, high: 2.5, log: true}
extra_noise_std: {low: 0.2, high: 1.2, log: true}
noise_multiplier: {low: 0.93, high: 1}
policy_kwargs.net_arch: [[], [8], [16], [32]]
