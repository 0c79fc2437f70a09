from layerscope.bench import kernel_cost


def test_dtypes_sizes_layouts_data_and_bins(table):
    table(kernel_cost, seconds=20)
