// Python runs a signal's handler only between its own instructions. So whatever happens within one
// call of this code happens as a whole, wherever Ctrl-C comes.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <optional>
#include <vector>

namespace layerscope {

namespace py = pybind11;

// Each item is a function and its arguments. None of the functions may be written in Python.
inline void call_all(const py::list& calls) {
  for (const py::handle item : calls) {
    const auto call = item.cast<py::tuple>();
    const py::object arguments = call[py::slice(1, static_cast<py::ssize_t>(call.size()), 1)];
    call[0](*arguments);
  }
}

// Copies rows to their place in a buffer, and empties them. It keeps the GIL: no thread adds to a
// row in between, and none makes this one wait to resume.
inline void move_rows(const py::buffer& target, const py::buffer& source) {
  const py::buffer_info to = target.request(true), from = source.request(true);
  if (to.shape != from.shape || to.strides != from.strides || to.itemsize != from.itemsize ||
      !PyBuffer_IsContiguous(from.view(), 'C')) {
    throw py::value_error("expected dense rows, and a place of the same shape for them");
  }
  memcpy(to.ptr, from.ptr, from.size * from.itemsize);
  memset(from.ptr, 0, from.size * from.itemsize);
}

// Several context managers as one. They are made on entering, since some of torch's take effect as
// soon as they exist. `then` is called once all of them have been entered.
class Contexts {
 public:
  Contexts(py::tuple makers, py::object then)
      : makers_(std::move(makers)), then_(std::move(then)) {}

  void enter() {
    try {
      for (const py::handle make : makers_) {
        py::object manager = make();
        manager.attr("__enter__")();
        entered_.push_back(std::move(manager));
      }
      then_();
    } catch (const py::error_already_set&) {
      exit(py::make_tuple(py::none(), py::none(), py::none()));
      throw;
    }
  }

  void exit(const py::args& exception) {
    std::optional<py::error_already_set> failure;
    for (; !entered_.empty(); entered_.pop_back()) {
      try {
        entered_.back().attr("__exit__")(*exception);
      } catch (const py::error_already_set& error) {
        failure = error;
      }
    }
    if (failure) throw *failure;
  }

 private:
  py::tuple makers_;
  py::object then_;
  std::vector<py::object> entered_;
};

}  // namespace layerscope
