"""The `ssdnumba::` operators. Saved programs name them, so a schema only ever gains trailing arguments with defaults.

The `_gradients` are in no forward program, so they may also gain results. An empty tensor stands for an absent
result. `resets`, which is not 0 where a document starts, is how format version 2 stored `seq_idx`.
"""

SCHEMAS = (
    "ssd(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias,"
    " Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus, float dt_min, float dt_max,"
    " str? backend, bool batch_invariant, bool return_final_state, Tensor? seq_idx=None) -> (Tensor, Tensor)",
    "ssd_flush(Tensor(a!) state, Tensor(b!) buffer, Tensor A, Tensor? state_indices, str? backend,"
    " Tensor? accepted=None) -> ()",
    "ssd_gradients(Tensor dy, Tensor? dfinal_state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D,"
    " Tensor? z, Tensor? dt_bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus,"
    " float dt_min, float dt_max, str? backend, bool batch_invariant, Tensor? seq_idx=None) -> (Tensor, Tensor,"
    " Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "ssd_into(Tensor(a!) out, Tensor(b!)? final_state, Tensor? state_indices, Tensor? initial_state_indices,"
    " Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, Tensor? initial_state,"
    " Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus, float dt_min, float dt_max, str? backend,"
    " bool batch_invariant, Tensor? checkpoint_offsets=None, Tensor? checkpoint_indices=None, Tensor? seq_idx=None)"
    " -> ()",
    "ssd_saving(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias,"
    " Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus, float dt_min, float dt_max,"
    " str? backend, bool batch_invariant, bool return_final_state, Tensor? seq_idx=None) -> (Tensor, Tensor, Tensor)",
    "ssd_saving_gradients(Tensor dy, Tensor? dfinal_state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C,"
    " Tensor? D, Tensor? z, Tensor? dt_bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay,"
    " Tensor saved_states, bool dt_softplus, float dt_min, float dt_max, str? backend, bool batch_invariant,"
    " Tensor? seq_idx=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "ssd_snapshots(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias,"
    " Tensor? initial_state, Tensor? log_decay, Tensor snapshot_offsets, bool dt_softplus, float dt_min, float dt_max,"
    " str? backend, bool batch_invariant, bool return_final_state, Tensor? seq_idx=None) -> (Tensor, Tensor, Tensor)",
    "ssd_snapshots_gradients(Tensor dy, Tensor? dfinal_state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C,"
    " Tensor? D, Tensor? z, Tensor? dt_bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay,"
    " bool dt_softplus, float dt_min, float dt_max, str? backend, bool batch_invariant, Tensor? seq_idx=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "ssd_state_gradient(Tensor dy, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z,"
    " Tensor? dt_bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus, float dt_min,"
    " float dt_max, str? backend, bool batch_invariant) -> Tensor",
    "ssd_states(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias,"
    " Tensor? initial_state, Tensor? cu_seqlens, Tensor? log_decay, bool dt_softplus, float dt_min, float dt_max,"
    " str? backend, bool batch_invariant) -> Tensor",
    "ssd_step(Tensor(a!) state, Tensor(b!) out, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D,"
    " Tensor? z, Tensor? dt_bias, Tensor? state_indices, bool dt_softplus, float dt_min, float dt_max, str? backend,"
    " Tensor(z!)? buffer=None, Tensor? accepted=None, Tensor? log_decay=None) -> ()",
    "conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? resets,"
    " Tensor? mask, str? activation, str? backend, bool return_final_state, Tensor? seq_idx=None) -> (Tensor, Tensor)",
    "conv1d_gradients(Tensor dy, Tensor? dfinal_state, Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state,"
    " Tensor? cu_seqlens, Tensor? resets, Tensor? mask, str? activation, str? backend, Tensor? seq_idx=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "conv1d_into(Tensor(a!) out, Tensor(b!)? final_state, Tensor? state_indices, Tensor? initial_state_indices,"
    " Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? resets, Tensor? mask,"
    " str? activation, str? backend, Tensor? checkpoint_offsets=None, Tensor? checkpoint_indices=None,"
    " Tensor? seq_idx=None) -> ()",
    "conv1d_step(Tensor(a!) state, Tensor(b!) out, Tensor x, Tensor weight, Tensor? bias, Tensor? state_indices,"
    " str? activation, str? backend) -> ()",
    "rmsnorm(Tensor x, Tensor weight, Tensor? bias, Tensor? z, float eps, int? group_size, bool norm_before_gate,"
    " str? backend) -> Tensor",
    "rmsnorm_gradients(Tensor dy, Tensor x, Tensor weight, Tensor? bias, Tensor? z, float eps, int? group_size,"
    " bool norm_before_gate, str? backend) -> (Tensor, Tensor, Tensor, Tensor)",
    "rmsnorm_into(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, Tensor? z, float eps, int? group_size,"
    " bool norm_before_gate, str? backend) -> ()",
    "add_rmsnorm(Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps, str? total_dtype, str? out_dtype,"
    " str? backend) -> (Tensor, Tensor)",
    "add_rmsnorm_gradients(Tensor dy, Tensor total, Tensor weight, Tensor? bias, Tensor? dtotal, float eps,"
    " str? x_dtype, str? residual_dtype, str? backend) -> (Tensor, Tensor, Tensor, Tensor)",
    "add_rmsnorm_into(Tensor(a!) out, Tensor(b!) total, Tensor x, Tensor? residual, Tensor weight, Tensor? bias,"
    " float eps, str? total_dtype, str? out_dtype, str? backend) -> ()",
    "add_rmsnorm_saving(Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps, str? total_dtype,"
    " str? out_dtype, str? backend) -> (Tensor, Tensor, Tensor)",
    "add_rmsnorm_saving_gradients(Tensor dy, Tensor rounded_total, Tensor weight, Tensor? bias, Tensor? dtotal,"
    " float eps, str? x_dtype, str? residual_dtype, str? backend) -> (Tensor, Tensor, Tensor, Tensor)",
    "mixer(Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias,"
    " Tensor? norm_weight, Tensor? initial_conv_state, Tensor? initial_state, Tensor? cu_seqlens, Tensor? resets,"
    " Tensor? mask, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps, int? group_size,"
    " bool norm_before_gate, str? backend, bool batch_invariant, bool return_final_state, Tensor? seq_idx=None,"
    " bool A_is_log=False) -> (Tensor, Tensor, Tensor)",
    "mixer_flush(Tensor(a!) state, Tensor(b!) conv_state, Tensor(c!) buffer, Tensor? state_indices, Tensor A,"
    " str? backend, Tensor? accepted=None, bool A_is_log=False) -> ()",
    "mixer_gradients(Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias,"
    " Tensor? norm_weight, Tensor? initial_conv_state, Tensor? initial_state, Tensor? cu_seqlens, Tensor? resets,"
    " Tensor? mask, Tensor dy, Tensor? dfinal_conv_state, Tensor? dfinal_state, int headdim, int ngroups,"
    " float dt_min, float dt_max, str? activation, float eps, int? group_size, bool norm_before_gate, str? backend,"
    " bool batch_invariant, bool return_final_state, Tensor? seq_idx=None, bool A_is_log=False) -> (Tensor, Tensor,"
    " Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "mixer_into(Tensor(a!) out, Tensor(b!)? final_conv_state, Tensor(c!)? final_state, Tensor? state_indices,"
    " Tensor? initial_state_indices, Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D,"
    " Tensor? dt_bias, Tensor? norm_weight, Tensor? initial_conv_state, Tensor? initial_state, Tensor? cu_seqlens,"
    " Tensor? resets, Tensor? mask, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps,"
    " int? group_size, bool norm_before_gate, str? backend, bool batch_invariant, Tensor? checkpoint_offsets=None,"
    " Tensor? checkpoint_indices=None, Tensor? seq_idx=None, bool A_is_log=False) -> ()",
    "mixer_saving(Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias,"
    " Tensor? norm_weight, Tensor? initial_conv_state, Tensor? initial_state, Tensor? cu_seqlens, Tensor? resets,"
    " Tensor? mask, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps, int? group_size,"
    " bool norm_before_gate, str? backend, bool batch_invariant, bool return_final_state, Tensor? seq_idx=None,"
    " bool A_is_log=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "mixer_saving_gradients(Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D,"
    " Tensor? dt_bias, Tensor? norm_weight, Tensor? initial_conv_state, Tensor? initial_state, Tensor? cu_seqlens,"
    " Tensor? resets, Tensor? mask, Tensor dy, Tensor? dfinal_conv_state, Tensor? dfinal_state, Tensor saved_states,"
    " Tensor saved_y, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps,"
    " int? group_size, bool norm_before_gate, str? backend, bool batch_invariant, bool return_final_state,"
    " Tensor? seq_idx=None, bool A_is_log=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,"
    " Tensor)",
    "mixer_step(Tensor(a!) conv_state, Tensor(b!) state, Tensor(c!) out, Tensor zxbcdt, Tensor conv_weight,"
    " Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias, Tensor? norm_weight, Tensor? state_indices,"
    " int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps, int? group_size,"
    " bool norm_before_gate, str? backend, bool batch_invariant, bool return_final_state, Tensor(z!)? buffer=None,"
    " Tensor? accepted=None, bool A_is_log=False) -> ()",
    "mamba3(Tensor x, Tensor dt, Tensor log_decay, Tensor B, Tensor C, Tensor trap, Tensor angles, Tensor? B_bias,"
    " Tensor? C_bias, Tensor? D, Tensor? z, Tensor? initial_state_angle, Tensor? initial_state_ssm,"
    " Tensor? initial_state_B, Tensor? initial_state_x, Tensor? cu_seqlens, str? backend, bool batch_invariant,"
    " bool return_final_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "mamba3_gradients(Tensor dy, Tensor? dfinal_state_angle, Tensor? dfinal_state_ssm, Tensor? dfinal_state_B,"
    " Tensor? dfinal_state_x, Tensor x, Tensor dt, Tensor log_decay, Tensor B, Tensor C, Tensor trap, Tensor angles,"
    " Tensor? B_bias, Tensor? C_bias, Tensor? D, Tensor? z, Tensor? initial_state_angle, Tensor? initial_state_ssm,"
    " Tensor? initial_state_B, Tensor? initial_state_x, Tensor? cu_seqlens, str? backend, bool batch_invariant,"
    " bool return_final_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,"
    " Tensor, Tensor, Tensor, Tensor, Tensor)",
    "mamba3_step(Tensor(a!) state_angle, Tensor(b!) state_ssm, Tensor(c!) state_B, Tensor(d!) state_x, Tensor(e!) out,"
    " Tensor x, Tensor dt, Tensor log_decay, Tensor B, Tensor C, Tensor trap, Tensor angles, Tensor? B_bias,"
    " Tensor? C_bias, Tensor? D, Tensor? z, Tensor? state_indices, str? backend) -> ()",
    "pool_accept(Tensor(a!) conv_states, Tensor(b!) states, Tensor(c!) buffer, Tensor state_indices, Tensor accepted,"
    " str? backend) -> ()",
    "pool_prefill(Tensor(a!) conv_states, Tensor(b!) states, Tensor(c!) buffer, Tensor(d!) out, Tensor zxbcdt,"
    " Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias, Tensor? norm_weight,"
    " Tensor? cu_seqlens, Tensor state_indices, Tensor? initial_state_indices, Tensor? checkpoint_offsets,"
    " Tensor? checkpoint_indices, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps,"
    " int? group_size, bool norm_before_gate, str? backend, bool batch_invariant, bool A_is_log) -> ()",
    "pool_step(Tensor(a!) conv_states, Tensor(b!) states, Tensor(c!) buffer, Tensor(d!) out, Tensor zxbcdt,"
    " Tensor conv_weight, Tensor? conv_bias, Tensor A, Tensor? D, Tensor? dt_bias, Tensor? norm_weight,"
    " Tensor state_indices, int headdim, int ngroups, float dt_min, float dt_max, str? activation, float eps,"
    " int? group_size, bool norm_before_gate, str? backend, bool batch_invariant, bool A_is_log) -> ()",
)
