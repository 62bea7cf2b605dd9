from tests.support.stock import Stock, assert_matches


class Flux2Klein(Stock):
    def request(self, prompt, source):
        return super().request(prompt, source) | {"image": source}

    def compare_calls(self, calls, stock_calls):
        """The stock pipeline makes one call for the prompt and another for the empty one."""
        assert len(calls) == self.rig.settings.sample.steps
        rows = [
            {name: value if name.endswith("_ids") else value[row] for name, value in call.items()}
            for call in calls
            for row in range(len(call["prediction"]))
        ]
        for ours, stock in zip(rows, stock_calls, strict=True):
            assert ours.keys() == stock.keys()
            for name, value in ours.items():
                assert_matches(value, stock[name][0], name)


STOCK = Flux2Klein
