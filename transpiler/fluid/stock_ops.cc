// The 675 ops that the CPU build of Paddle 1.8.5 registers.
#include "transpiler/fluid/stock_ops.h"

#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace blockmap::fluid {
namespace {

// Each of these also has a gradient op, named with "_grad".
constexpr absl::string_view kWithGradient =
    "abs acos add_position_encoding addmm affine_channel affine_grid argsort asin atan batch_norm "
    "bce_loss bicubic_interp bilinear_interp bilinear_tensor_product bmm bpr_loss brelu ceil "
    "center_loss clip concat conditional_block conv2d conv2d_transpose conv3d conv3d_transpose "
    "conv_shift cos cos_sim crop crop_tensor cross cross_entropy cudnn_lstm cvm data_norm "
    "deformable_conv deformable_conv_v1 deformable_psroi_pooling depthwise_conv2d "
    "depthwise_conv2d_transpose dist dot dropout elementwise_add elementwise_div elementwise_max "
    "elementwise_min elementwise_mul elementwise_pow elementwise_sub elu erf exp expand expand_as "
    "filter_by_instag flatten flatten2 floor frobenius_norm fsp fused_elemwise_activation "
    "fused_embedding_seq_pool gather gather_nd gelu grid_sampler group_norm gru gru_unit "
    "hard_shrink hard_sigmoid hard_swish hierarchical_sigmoid hinge_loss huber_loss im2sequence "
    "index_sample index_select inplace_abn instance_norm kldiv_loss kron l1_norm label_smooth "
    "layer_norm leaky_relu linear_chain_crf lod_reset log log1p log_loss logsigmoid lookup_table "
    "lookup_table_v2 lrn lstm lstm_unit lstmp margin_rank_loss match_matrix_tensor matmul "
    "max_pool2d_with_index max_pool3d_with_index maxout mean meshgrid mish modified_huber_loss "
    "mul multiplex nce nearest_interp nll_loss norm p_norm pad pad2d pad_constant_like "
    "partial_concat partial_sum pixel_shuffle pool2d pool3d pow prelu prroi_pool psroi_pool "
    "pyramid_hash rank_attention rank_loss reciprocal recurrent reduce_max reduce_mean reduce_min "
    "reduce_prod reduce_sum relu relu6 reorder_lod_tensor_by_rank reshape reshape2 reverse "
    "rnn_memory_helper roi_align roi_perspective_transform roi_pool roll round row_conv rsqrt "
    "run_program sample_logits scatter scatter_nd_add selu sequence_concat sequence_conv "
    "sequence_expand sequence_expand_as sequence_pad sequence_pool sequence_reshape "
    "sequence_scatter sequence_slice sequence_softmax sequence_topk_avg_pooling sequence_unpad "
    "shrink_rnn_memory shuffle_batch shuffle_channel sigmoid sigmoid_cross_entropy_with_logits "
    "sigmoid_focal_loss sin slice smooth_l1_loss soft_relu softmax softmax_with_cross_entropy "
    "softplus softshrink softsign space_to_depth spectral_norm spp sqrt square "
    "squared_l2_distance squared_l2_norm squeeze squeeze2 stack stanh strided_slice swish tanh "
    "tanh_shrink teacher_student_sigmoid_loss temporal_shift tensor_array_to_tensor "
    "thresholded_relu top_k trace transpose transpose2 tree_conv tril_triu trilinear_interp "
    "unfold unpool unsqueeze unsqueeze2 unstack var_conv_2d warpctc where while yolov3_loss ";

constexpr absl::string_view kOthers =
    "accuracy adadelta adagrad adam adamax allclose allreduce anchor_generator arg_max arg_min "
    "array_to_lod_tensor assign assign_value attention_lstm auc average_accumulates beam_search "
    "beam_search_decode bipartite_match box_clip box_coder box_decoder_and_assign broadcast "
    "c_allgather c_allreduce_max c_allreduce_min c_allreduce_prod c_allreduce_sum c_broadcast "
    "c_comm_init c_comm_init_all c_reducescatter c_sync_calc_stream c_sync_comm_stream cast "
    "checkpoint_notify chunk_eval clip_by_norm coalesce_tensor collect_fpn_proposals "
    "conditional_block_infer conv2d_grad_grad conv3d_grad_grad create_double_buffer_reader "
    "create_py_reader crf_decoding cross_entropy2 cross_entropy_grad2 ctc_align cumsum "
    "decayed_adagrad delete_var density_prior_box dequantize dequantize_abs_max dequantize_log "
    "detection_map dgc_clip_by_norm dgc_momentum diag diag_embed distribute_fpn_proposals "
    "distributed_lookup_table dpsgd edit_distance elementwise_add_grad_grad "
    "elementwise_div_grad_grad elementwise_floordiv elementwise_mod elementwise_mul_grad_grad "
    "elementwise_sub_grad_grad elu_grad_grad equal equal_reduce eye "
    "fake_channel_wise_dequantize_max_abs fake_channel_wise_quantize_abs_max "
    "fake_dequantize_max_abs fake_init fake_quantize_abs_max "
    "fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max "
    "fake_quantize_range_abs_max fc feed fetch fetch_barrier fill fill_any_like fill_constant "
    "fill_constant_batch_size_like fill_zeros_like fill_zeros_like2 fl_listen_and_serv flip ftrl "
    "fused_embedding_fc_lstm fusion_gru fusion_lstm fusion_repeated_fc_relu "
    "fusion_seqconv_eltadd_relu fusion_seqexpand_concat_fc fusion_seqpool_concat "
    "fusion_seqpool_cvm_concat fusion_squared_mat_sub gather_tree gaussian_random "
    "gaussian_random_batch_size_like generate_mask_labels generate_proposal_labels "
    "generate_proposals get_places get_tensor_from_selected_rows greater_equal greater_than hash "
    "increment instance_norm_grad_grad iou_similarity is_empty isfinite isinf isnan lamb "
    "lars_momentum leaky_relu_grad_grad less_equal less_than linspace listen_and_serv load "
    "load_combine locality_aware_nms lod_array_length lod_rank_table lod_tensor_to_array "
    "logical_and logical_not logical_or logical_xor lookup_sparse_table lookup_table_dequant "
    "matrix_nms max_sequence_len mean_iou merge_ids merge_lod_tensor merge_lod_tensor_infer "
    "merge_selected_rows mine_hard_examples minus momentum moving_average_abs_max_scale "
    "mul_grad_grad multiclass_nms multiclass_nms2 not_equal one_hot one_hot_v2 "
    "polygon_box_transform positive_negative_pair precision_recall prefetch print prior_box "
    "proximal_adagrad proximal_gd pull_box_sparse pull_sparse pull_sparse_v2 push_box_sparse "
    "push_dense push_sparse push_sparse_v2 py_func quantize randint random_crop randperm range "
    "read read_from_array recv recv_save reduce_all reduce_any ref_by_trainer_id relu_grad_grad "
    "requantize reshape2_grad_grad retinanet_detection_output retinanet_target_assign rmsprop "
    "rpn_target_assign sampling_id save save_combine scale seed select_input select_output send "
    "send_barrier sequence_enumerate sequence_erase sequence_mask sequence_reverse sgd shape "
    "shard_index sign similarity_focus size split split_byref split_ids split_lod_tensor "
    "split_selected_rows sqrt_grad_grad square_grad_grad sum target_assign tdm_child tdm_sampler "
    "truncated_gaussian_random unbind uniform_random uniform_random_batch_size_like unique "
    "unique_with_counts where_index write_to_array yolo_box ";

absl::flat_hash_set<std::string> StockOps() {
  absl::flat_hash_set<std::string> types = absl::StrSplit(kOthers, ' ', absl::SkipEmpty());
  for (const absl::string_view type : absl::StrSplit(kWithGradient, ' ', absl::SkipEmpty())) {
    types.emplace(type);
    types.insert(absl::StrCat(type, "_grad"));
  }
  return types;
}

}  // namespace

bool IsStockOp(absl::string_view type) {
  static const auto kTypes = StockOps();
  return kTypes.contains(type);
}

}  // namespace blockmap::fluid
