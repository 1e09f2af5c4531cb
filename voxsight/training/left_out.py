"""InnerEye's fields, flags and hooks that Voxsight does not have, and what to do instead."""

_NO_AZURE = "Voxsight does not use Azure. Give --local_dataset, and see docs/scaling.md for clusters."
_ADVICE = {
    _NO_AZURE: (
        "azureml azure_dataset_id extra_azure_dataset_ids use_dataset_mount dataset_mountpoint cluster hyperdrive tag "
        "experiment_name wait_for_completion docker_shm_size subscription_id tenant_id application_id resource_group "
        "workspace_name azureml_datastore only_register_model pytest_mark max_run_duration"
    ),
    "Start one process for each GPU with torchrun, srun or --launcher=ray.": "num_nodes",
    "Use --resume=RUN.": "run_recovery_id start_epoch pretraining_run_recovery_id",
    "Download the model folder, and give it as --local_weights_path.": "weights_url",
    "List several folders in --local_dataset.": "extra_local_dataset_paths",
    "Use checkpoint_interval and checkpoints_to_keep.": (
        "autosave_every_n_val_epochs save_start_epoch save_step_epochs recovery_checkpoint_save_interval"
    ),
    "Remove it: the best epoch by --monitor is tested.": "test_start_epoch test_step_epochs test_diff_epochs",
    "Use inference_on_train_set, inference_on_val_set and inference_on_test_set, which cover an ensemble too.": (
        "ensemble_inference_on_train_set ensemble_inference_on_val_set ensemble_inference_on_test_set "
        "perform_training_set_inference perform_validation_and_test_set_inference"
    ),
    "Remove it: batches are cut on the training device, and are always full.": "pin_memory drop_last_batch_in_training",
    "Remove it: epoch_metrics.csv has each epoch's memory and times.": "monitoring_interval_seconds",
    "Remove it: the report shows Grad-CAM for the worst cases.": "max_batch_grad_cam",
    "Use generate_report, or voxsight check to see the data.": (
        "is_plotting_enabled show_patch_sampling store_dataset_sample"
    ),
    "Use num_dataload_workers.": "num_dataset_reader_workers",
    "Use class_names.": "target_names",
    "Crop in get_image_transform.": "center_crop_size",
    "Pass the pooling to your network in create_model.": "aggregation_type",
    "Use mask_file_column, with cells such as file.h5|segmentation.": "load_segmentation",
    "Write each file's path from the data set's folder.": "traverse_dirs_when_loading",
    "Remove it: the default network sees each column's first and last value.": "add_differences_for_features",
    "Remove it: temperature_scaling is on by default.": "temperature_scaling_config",
    "Remove it: classes get a sigmoid or a softmax, and numbers stay as they are.": (
        "get_post_loss_logits_normalization_function"
    ),
    "Use voxsight tune.": "get_parameter_search_hyperdrive_config",
}
LEFT_OUT = {name: advice for advice, names in _ADVICE.items() for name in names.split()}
