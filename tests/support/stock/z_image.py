import torch

from tests.support.stock import Stock, assert_matches


class ZImage(Stock):
    def record_calls(self, module, calls):
        """Stock diffusers passes lists of rows where we pass tensors."""

        def record(_, args, output):
            latents, time, text = args[:3]
            prediction = output if torch.is_tensor(output) else torch.stack(output[0])
            words = torch.cat([row[row.any(-1)] for row in text])
            calls.append([torch.stack(list(latents)), time, words, prediction])

        module.register_forward_hook(record)

    def compare_calls(self, calls, stock_calls):
        assert len(calls) == len(stock_calls) == self.rig.settings.sample.steps
        for ours, stock in zip(calls, stock_calls, strict=True):
            names = ("latents", "time", "text", "prediction")
            for value, wanted, name in zip(ours, stock, names, strict=True):
                assert_matches(value, wanted, name)


STOCK = ZImage
