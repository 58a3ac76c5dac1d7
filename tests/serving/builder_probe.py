"""A vLLM worker extension that names the builders in use."""

from serving.probe import AttentionProbe


class BuilderProbe(AttentionProbe):
    def builders(self):
        groups = [group for groups in self.model_runner.attn_groups for group in groups]
        return sorted(type(group.get_metadata_builder(0)).__name__ for group in groups)

    def sizes_with_fixed_metadata(self):
        return sorted(requests for requests, _ in self.model_runner.model_state.captured)
