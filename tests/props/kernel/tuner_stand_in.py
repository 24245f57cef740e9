"""What ulpcheck touches of `triton.runtime.autotuner`, for machines without Triton."""


class OutOfResources(Exception):
    pass


class Config:
    def __init__(self, kwargs, num_warps=4, num_stages=3, pre_hook=None):
        self.kwargs, self.num_warps, self.num_stages, self.pre_hook = kwargs, num_warps, num_stages, pre_hook

    def all_kwargs(self):
        return {**self.kwargs, "num_warps": self.num_warps, "num_ctas": 1, "num_stages": self.num_stages}


class Autotuner:
    def __init__(self, fn, arg_names, configs, key, reset_to_zero, restore_value, prune_configs_by, do_bench):
        self.fn, self.arg_names, self.configs, self.cache = fn, arg_names, configs, {}
        self._zeroed, self._restored = reset_to_zero or [], restore_value or []
        self._prune = (prune_configs_by or {}).get("early_config_prune")
        self.do_bench = do_bench

    def prune_configs(self, kwargs):
        return self._prune(self.configs, self.nargs, **kwargs) if self._prune else self.configs

    def run(self, *args, **kwargs):
        self.nargs = named = dict(zip(self.arg_names, args, strict=False))

        def launch(config):
            if config.pre_hook:
                config.pre_hook(named | config.all_kwargs())
            self.fn.run(*args, **kwargs, **config.all_kwargs())

        def reset():
            for name in self._zeroed:
                named[name].zero_()

        def time(config):
            reset()
            copies = {name: named[name].clone() for name in self._restored}
            timing = self.do_bench(lambda: launch(config), quantiles=(0.5, 0.2, 0.8))
            for name, copy in copies.items():
                named[name].copy_(copy)
            return timing

        if self.configs[1:] and not self.cache:
            self.cache[()] = min(self.prune_configs(kwargs), key=time)
            reset()
        self.best_config = self.cache.get((), self.configs[0])
        launch(self.best_config)
