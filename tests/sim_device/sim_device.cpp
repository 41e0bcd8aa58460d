// The stand-in accelerator: torch's PrivateUse1 backend over host memory and the CPU's kernels. See __init__.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;
using c10::IValue;
using std::optional;

// Python reads and writes these through ctypes. They are atomic because backward runs on a thread per device.
extern "C" {
std::atomic<long> sim_launches = 0;
std::atomic<long> sim_syncs = 0;
std::atomic<long> sim_device_syncs = 0;  // those of the syncs that wait for every stream
std::atomic<long> sim_allocs = 0;
std::atomic<long> sim_reseeds = 0;    // how often a device's own generator had its state or seed set
std::atomic<long> sim_live = 0;       // bytes, on both devices together
std::atomic<long> sim_peak = 0;       // the highest sim_live
std::atomic<long> sim_capacity = -1;  // the most that sim_live may be; -1 for no limit
std::atomic<long> sim_lag = -1;       // launches from an assert to its error; -1 raises the CPU's error instead
std::atomic<long> sim_poison = -1;    // launches left until that error; -1 while no kernel has asserted
std::atomic<long> sim_blas_text = 0;
std::atomic<long> sim_blocking = 0;
std::atomic<long> sim_raises_once = 0;  // an assert is reported as MPS does it
std::atomic<long> sim_garbage = 0;      // what unfinished work reads as: 1 for NaN, 2 for zero; 0 if none is unfinished
std::atomic<long> sim_capturing = 0;  // 1 during a capture, and 2 once a sync has spoiled it
}

namespace {

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex DEVICES = 2;
const c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1);
const c10::DispatchKeySet CPU_KEYS(c10::DispatchKey::CPU);
thread_local DeviceIndex current = 0;

bool contains(const std::string& text, const char* part) {
  return text.find(part) != text.npos;
}

// ---- Streams. Work is done at once, but with `sim_garbage` only those who have waited for it get its results.

constexpr int STREAMS = 4;  // on each device; the first is the default
thread_local int current_streams[DEVICES] = {};

// How far each stream's work is known to have got. The host has one of these, and so has each stream and event.
struct Clock : std::array<long, DEVICES * STREAMS> {
  void merge(const Clock& other) {
    for (size_t stream = 0; stream < size(); stream++) {
      (*this)[stream] = std::max((*this)[stream], other[stream]);
    }
  }
};

struct Work {
  int stream;
  long tick;
};

struct LateCopy {
  Work work;
  Tensor destination, data;
};

std::recursive_mutex& streams_mutex = *new std::recursive_mutex;  // these are never destroyed, as in PinnedAllocator
auto& last_writes = *new std::map<const void*, Work>;             // by the address of a storage
auto& late_copies = *new std::vector<LateCopy>;
Clock host_clock = {}, stream_clocks[DEVICES * STREAMS] = {};

int number_of(const c10::Stream& stream) {
  return stream.device_index() * STREAMS + stream.id();
}

int current_stream(Device device) {
  auto index = device.has_index() ? device.index() : current;
  return index * STREAMS + current_streams[index];
}

Work enqueue(Device device) {
  std::lock_guard lock(streams_mutex);
  int stream = current_stream(device);
  return {stream, ++stream_clocks[stream][stream]};
}

void note_write(const Tensor& tensor) {
  if (sim_garbage && tensor.defined() && tensor.device().type() == SIM) {
    std::lock_guard lock(streams_mutex);
    last_writes[tensor.storage().data()] = enqueue(tensor.device());
  }
}

// Whether a kernel on the current stream would read the tensor before another stream has written it.
bool is_unfinished(const Tensor& tensor) {
  std::lock_guard lock(streams_mutex);
  auto found = last_writes.find(tensor.storage().data());
  if (!sim_garbage || found == last_writes.end() || !tensor.is_floating_point()) {
    return false;
  }
  auto [stream, tick] = found->second;
  return host_clock[stream] < tick && stream_clocks[current_stream(tensor.device())][stream] < tick;
}

Tensor spoiled(Tensor on_host) {
  return on_host.fill_(sim_garbage == 1 ? NAN : 0);
}

void wait_for(const Clock& clock) {
  std::lock_guard lock(streams_mutex);
  host_clock.merge(clock);
  std::erase_if(late_copies, [](LateCopy& copy) {
    bool has_arrived = copy.work.tick <= host_clock[copy.work.stream];
    if (has_arrived) {
      copy.destination.copy_(copy.data);
    }
    return has_arrived;
  });
}

bool has_reached(const Clock& clock) {
  std::lock_guard lock(streams_mutex);
  return std::equal(clock.begin(), clock.end(), host_clock.begin(), std::less_equal());
}

// ---- Launches, syncs and the errors that they notice

[[noreturn]] void raise_cuda_error(int code, const char* name, const char* text) {
  const char* lateness =
      "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
      "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n";
  auto message = c10::str(
      "CUDA error: ", text, "\nSearch for `", name,
      "' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for more information.\n",
      sim_blocking ? "" : lateness, "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n");
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, message);
}

bool has_asserted() {
  return sim_poison >= 0;
}

std::string kernel_message;

void raise_if_asserted() {
  if (has_asserted() && sim_raises_once) {
    sim_poison = -1;
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 1, kernel_message);
  }
  if (has_asserted()) {
    sim_poison = 0;  // the error is sticky
    raise_cuda_error(710, "cudaErrorAssert", "device-side assert triggered");
  }
}

void count_launch(const std::string& op) {
  sim_launches++;
  if (sim_poison > 0) {
    sim_poison--;
    return;
  }
  TORCH_CHECK(  // cuBLAS's errors have no footer
      !(has_asserted() && sim_blas_text && contains(op, "mm")),
      "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling "
      "`cublasSgemm( handle, opa, opb, m, n, k, &alpha, a, lda, b, ldb, &beta, c, ldc)`");
  raise_if_asserted();
}

void count_sync(const Clock& awaited) {
  sim_syncs++;
  if (sim_capturing) {
    sim_capturing = 2;
    raise_cuda_error(900, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing");
  }
  raise_if_asserted();
  wait_for(awaited);
}

void count_sync(Device device) {
  count_sync(stream_clocks[current_stream(device)]);
}

// ---- Memory

std::string format_size(long bytes) {
  if (bytes <= 1024) {
    return c10::str(bytes, " bytes");
  }
  bool is_small = bytes <= 1048576;
  char text[32];
  snprintf(text, sizeof text, "%.2f %s", bytes / (is_small ? 1024.0 : 1048576.0), is_small ? "KiB" : "MiB");
  return text;
}

void reserve(long bytes) {
  long capacity = sim_capacity;
  TORCH_CHECK_WITH(
      OutOfMemoryError, capacity < 0 || sim_live + bytes <= capacity,
      "CUDA out of memory. Tried to allocate ", format_size(bytes), ". GPU ", int(current),
      " has a total capacity of ", format_size(capacity), " of which ", format_size(capacity - sim_live),
      " is free. Of the allocated memory ", format_size(sim_live),
      " is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated. If reserved but unallocated "
      "memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See "
      "documentation for Memory Management  (https://pytorch.org/docs/stable/notes/cuda.html#environment-variables)");
  long live = sim_live += bytes;
  long peak = sim_peak;
  while (live > peak && !sim_peak.compare_exchange_weak(peak, live)) {
  }
}

struct SimAllocator : c10::DeviceAllocator {
  // A deleter is given only the address, so the size goes in front of the data. 64 keeps the alignment.
  static constexpr size_t HEADER = 64;

  c10::DataPtr allocate(size_t bytes) override {
    sim_allocs++;
    if (bytes == 0) {
      return {nullptr, Device(SIM, current)};
    }
    reserve(bytes);
    char* block;
    try {
      block = static_cast<char*>(c10::alloc_cpu(HEADER + bytes));
    } catch (...) {  // the host has no room either
      sim_live -= bytes;
      throw;
    }
    *reinterpret_cast<long*>(block) = bytes;
    return {block + HEADER, block + HEADER, &release, Device(SIM, current)};
  }

  static void release(void* data) {
    auto* block = static_cast<char*>(data) - HEADER;
    std::lock_guard lock(streams_mutex);
    last_writes.erase(data);
    sim_live -= *reinterpret_cast<long*>(block);
    c10::free_cpu(block);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  // For torch.accelerator's memory functions, which libraries call whatever device they train on. Nothing is cached.
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { sim_peak = sim_live.load(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = sim_live;
    stats.allocated_bytes[0].peak = sim_peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  // Free and total bytes. It has no `override` because torch 2.9 lacks it.
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) {
    long total = sim_capacity < 0 ? 80L << 30 : sim_capacity.load();
    return {total - sim_live, total};
  }
} allocator;
REGISTER_ALLOCATOR(SIM, &allocator);

struct PinnedAllocator : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // never destroyed: a tensor may be freed during exit

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard lock(mutex);
    blocks.insert(data);
    return {data, data, &release, Device(c10::kCPU)};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.count(data);
  }
} pinned_allocator;

void resize_bytes(const c10::Storage& storage, size_t bytes) {
  auto fresh = allocator.allocate(bytes);
  fresh.unsafe_set_device(storage.device());
  if (bytes && storage.nbytes()) {
    memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// ---- What torch asks of a backend

// A generator on the device, which draws as the CPU's do.
struct SimGenerator : c10::GeneratorImpl {
  explicit SimGenerator(DeviceIndex index) : GeneratorImpl(Device(SIM, index < 0 ? current : index), SIM_KEYS) {}

  static SimGenerator& of(const at::Generator& generator) {
    auto type = generator.device().type();
    TORCH_CHECK(type == SIM, "Expected a 'sim' device type for generator but found '", type, "'");
    return *generator.get<SimGenerator>();
  }

  void set_current_seed(uint64_t seed) override {
    sim_reseeds += is_default;
    host.set_current_seed(seed);
  }
  void set_state(const c10::TensorImpl& state) override {
    sim_reseeds += is_default;
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  SimGenerator* clone_impl() const override {
    auto* copy = new SimGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }

  at::Generator host = at::detail::createCPUGenerator();
  bool is_default = false;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, current); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current = device.index();
    }
  }
  Device exchangeDevice(Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  static c10::Stream stream_of(Device device, int id) {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : Device(SIM, current), id);
  }
  c10::Stream getStream(Device device) const override { return stream_of(device, current_stream(device) % STREAMS); }
  c10::Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
  c10::Stream getNewStream(Device device, int) const override {
    static std::atomic<int> count = 0;
    return stream_of(device, 1 + count++ % (STREAMS - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return is_done(stream_clocks[number_of(stream)]); }
  void synchronizeStream(const c10::Stream& stream) const override { count_sync(stream_clocks[number_of(stream)]); }
  void synchronizeDevice(const DeviceIndex index) const override {
    sim_device_syncs++;
    Clock all = {};
    for (int id = 0; id < STREAMS; id++) {
      all.merge(stream_clocks[number_of(stream_of(Device(SIM, index), id))]);
    }
    count_sync(all);
  }

  // An event is a Clock.
  void record(void** event, const c10::Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    std::lock_guard lock(streams_mutex);
    delete static_cast<Clock*>(*event);
    *event = new Clock(stream_clocks[number_of(stream)]);
  }
  void block(void* event, const c10::Stream& stream) const override {
    std::lock_guard lock(streams_mutex);
    stream_clocks[number_of(stream)].merge(clock_of(event));
  }
  bool queryEvent(void* event) const override { return is_done(clock_of(event)); }
  void synchronizeEvent(void* event) const override { count_sync(clock_of(event)); }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  static Clock clock_of(void* event) { return event ? *static_cast<Clock*>(event) : Clock{}; }

  // A query must not vouch for a copy that an assert has stopped.
  static bool is_done(const Clock& clock) {
    raise_if_asserted();
    return has_reached(clock);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<SimGenerator>(index); }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_bytes(storage, bytes);
  }
};
const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// ---- Between the device and the host

Tensor tensor_over(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The same memory, as a CPU tensor.
Tensor host_alias(const Tensor& tensor) {
  if (!tensor.defined() || tensor.device().type() != SIM) {
    return tensor;
  }
  c10::DataPtr data(tensor.storage().mutable_data(), Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  return tensor_over(storage, CPU_KEYS, tensor);
}

// The same, as a kernel on the current stream finds it.
Tensor as_read(const Tensor& tensor) {
  return is_unfinished(tensor) ? spoiled(host_alias(tensor).clone()) : host_alias(tensor);
}

Tensor copy_to_device(const Tensor& tensor, Device device) {
  if (!tensor.defined() || !tensor.is_cpu()) {
    return tensor;
  }
  c10::DeviceGuard guard(device);
  c10::Storage storage({}, tensor.storage().nbytes(), &allocator, /*resizable=*/true);
  if (storage.nbytes()) {
    memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  }
  return tensor_over(storage, SIM_KEYS, tensor);
}

// ---- The ops that can't fall back to the CPU's kernels

Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> dtype, optional<c10::Layout>,
    optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_strided_generic(size, stride, &allocator, SIM_KEYS, c10::dtype_or_default(dtype));
}

Tensor empty(
    IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<Device> device, optional<bool>,
    optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_generic(size, &allocator, SIM_KEYS, c10::dtype_or_default(dtype), format);
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<c10::MemoryFormat> format) {
  if (self.sizes() != size) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) {
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  size_t bytes = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), self.storage_offset());
  if (bytes > self.storage().nbytes()) {
    resize_bytes(self.storage(), bytes);
  }
  return self;
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool non_blocking) {
  if (destination.is_cpu() && !non_blocking) {
    count_sync(source.device());
  } else {
    count_launch("copy");
  }
  if (destination.is_cpu() && has_asserted() && !sim_raises_once) {
    return destination;  // the stream stopped at the assert, so the data never arrives
  }
  bool is_late = sim_garbage && non_blocking && destination.is_cpu() && destination.is_floating_point();
  if (is_late) {
    std::lock_guard lock(streams_mutex);
    Tensor memory = tensor_over(destination.storage(), CPU_KEYS, destination);  // which autograd knows nothing of
    late_copies.push_back({enqueue(source.device()), spoiled(memory), as_read(source).clone()});
    return destination;
  }
  host_alias(destination).copy_(as_read(source));
  note_write(destination);
  return destination;
}

c10::Scalar local_scalar(const Tensor& self) {
  count_sync(self.device());
  return as_read(self).item();
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_storage_offset(offset);
    impl->set_sizes_contiguous(size);
  }
  return self;
}

Tensor& set_whole_storage(Tensor& self, c10::Storage storage) {
  return set_storage(self, storage, 0, {int64_t(storage.nbytes() / self.itemsize())}, {1});
}

Tensor& set_tensor(Tensor& self, const Tensor& source) {
  return set_storage(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// ---- Random streams

optional<at::Generator> generators[DEVICES];  // Python makes them, and seeds and saves them itself

// While one exists, the CPU's kernels draw from a device's stream. Not every random op takes a generator.
class DeviceStream {
 public:
  explicit DeviceStream(Device device) : generator_(*generators[device.has_index() ? device.index() : current]) {
    swap();
  }
  ~DeviceStream() { swap(); }

 private:
  void swap() {
    auto cpu = at::detail::getDefaultCPUGenerator();
    auto state = cpu.get_state();
    cpu.set_state(generator_.get_state());
    generator_.set_state(state);
  }

  static inline std::recursive_mutex mutex_;  // two devices' backward threads may both recompute a dropout
  std::lock_guard<std::recursive_mutex> lock_{mutex_};
  at::Generator generator_;
};

// ---- Every other op: run the CPU's kernel on the same memory

using Values = std::vector<IValue>;
using Aliases = std::vector<std::pair<Tensor, Tensor>>;  // each operand on the device, and its host alias

const std::set<std::string> TAKE_HOST_TENSORS = {
    "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"};
const std::set<std::string> NEED_A_SYNC = {
    "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"};

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  auto apply = [&](const Tensor& tensor) -> Tensor { return tensor.defined() ? function(tensor) : tensor; };
  if (value.isTensor()) {
    return apply(value.toTensor());
  }
  if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (auto& tensor : value.toTensorVector()) {
      list.push_back(apply(tensor));
    }
    return list;
  }
  if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> list;
    for (auto& tensor : value.toOptionalTensorVector()) {
      list.push_back(tensor ? optional<Tensor>(apply(*tensor)) : tensor);
    }
    return list;
  }
  return value;
}

Device device_of(const Values& args) {
  optional<Device> device;
  for (auto& arg : args) {
    if (arg.isDevice()) {
      device = arg.toDevice();
    }
    map_tensors(arg, [&](const Tensor& tensor) {
      if (!device && !tensor.is_cpu()) {
        device = tensor.device();
      }
      return tensor;
    });
  }
  return device.value_or(Device(SIM, current));
}

Values host_arguments(const std::string& name, const Values& args, Device device, Aliases& aliases) {
  auto to_host = [&](const Tensor& tensor) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || TAKE_HOST_TENSORS.count(name))) {
      return tensor;
    }
    TORCH_CHECK(
        tensor.device() == device, "Expected all tensors to be on the same device, but found at least two devices, ",
        device, " and ", tensor.device(), "!");
    return aliases.emplace_back(tensor, as_read(tensor)).second;
  };
  Values on_host;
  for (auto& arg : args) {
    if (arg.isDevice()) {
      on_host.push_back(Device(c10::kCPU));
    } else if (arg.isGenerator()) {
      on_host.push_back(SimGenerator::of(arg.toGenerator()).host);
    } else {
      on_host.push_back(map_tensors(arg, to_host));
    }
  }
  return on_host;
}

// Where the CPU raises and CUDA asserts in the kernel: arguments that the CPU accepts, for a result of the right shape.
optional<Values> harmless_arguments(const Values& args, const std::string& error) {
  bool is_index = contains(error, "out of range") || contains(error, "out of bounds");
  bool is_value = contains(error, "should be between 0 and 1") ||  // binary_cross_entropy
      contains(error, "probability tensor contains") || contains(error, "invalid multinomial distribution");
  bool is_mask = contains(error, "Number of elements of source < number of ones in mask");  // masked_scatter
  is_value |= contains(error, "invalid Poisson rate");
  if (!is_index && !is_value && !is_mask) {
    return std::nullopt;
  }
  auto replace = [&](const Tensor& tensor) -> Tensor {
    if (is_value) {
      return tensor.clone().fill_(1);
    }
    if (is_mask) {
      return tensor.scalar_type() == c10::kBool ? tensor.clone().zero_() : tensor;
    }
    bool holds_indices = tensor.scalar_type() == c10::kLong || tensor.scalar_type() == c10::kInt;
    return holds_indices ? tensor.clone().zero_() : tensor;
  };
  Values harmless;
  for (auto& arg : args) {
    harmless.push_back(map_tensors(arg, replace));
  }
  return harmless;
}

Values call_on_cpu(const c10::OperatorHandle& op, Values stack) {
  op.redispatchBoxed(CPU_KEYS, &stack);
  return stack;
}

// A kernel that asserts raises nothing now. The device dies `sim_lag` launches later, or at the next sync.
Values run_kernel(const c10::OperatorHandle& op, const Values& args) {
  try {
    return call_on_cpu(op, args);
  } catch (const c10::Error& error) {
    auto harmless = sim_lag < 0 ? std::nullopt : harmless_arguments(args, error.what_without_backtrace());
    if (!harmless) {
      throw;
    }
    auto results = call_on_cpu(op, *harmless);  // raises again for what CUDA checks on the host, such as a bad dim
    if (!has_asserted()) {
      sim_poison = sim_lag.load();
      kernel_message = error.what_without_backtrace();
    }
    if (sim_blocking) {
      count_sync(Device(SIM));
    }
    return results;
  }
}

// A kernel may have resized an operand, as it does with `out=`.
void follow_resize(const Tensor& tensor, const Tensor& alias) {
  if (is_unfinished(tensor)) {
    return;  // the kernel got garbage in its place
  }
  bool has_moved = tensor.storage().data() != alias.storage().data();
  if (has_moved) {
    resize_bytes(tensor.storage(), alias.storage().nbytes());
    memcpy(tensor.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
  }
  if (has_moved || tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
}

Tensor device_result(const Tensor& result, Device device, const Aliases& aliases) {
  for (auto& [tensor, alias] : aliases) {
    if (alias.is_same(result)) {
      return tensor;  // an in-place op returns its operand
    }
  }
  return copy_to_device(result, device);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto name = schema.name().substr(schema.name().find("::") + 2);
  Values args(stack->end() - schema.arguments().size(), stack->end());
  Device device = device_of(args);
  Aliases aliases;
  Values on_host = host_arguments(name, args, device, aliases);

  count_launch(name);
  if (NEED_A_SYNC.count(name)) {
    count_sync(device);
  }
  optional<DeviceStream> stream;
  bool has_generator = std::any_of(args.begin(), args.end(), [](auto& arg) { return arg.isGenerator(); });
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !has_generator) {
    stream.emplace(device);
  }
  Values results = run_kernel(op, on_host);

  for (auto& [tensor, alias] : aliases) {
    follow_resize(tensor, alias);
  }
  stack->resize(stack->size() - args.size());
  for (auto& result : results) {
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) { return device_result(tensor, device, aliases); }));
    map_tensors(stack->back(), [](const Tensor& tensor) { return note_write(tensor), tensor; });
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_local_scalar_dense", local_scalar);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", set_whole_storage);
  m.impl("set_.source_Tensor", set_tensor);

  // Views share their base's memory, and launch nothing.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);

  // torch would split these into many ops. On CUDA each is one launch.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "aminmax",
                    "_foreach_norm.Scalar", "_foreach_max", "mse_loss", "smooth_l1_loss"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
  }
}

// The CPU's copy resolves these bits. torch's own fallback would do it with a copy, and so recurse.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(sim, m) {
  m.def("finish", [] { std::for_each(std::begin(stream_clocks), std::end(stream_clocks), wait_for); });
  m.def("set_generator", [](int64_t index, optional<at::Generator> generator) {
    SimGenerator::of(*generator).is_default = true;
    generators[index] = SimGenerator::of(*generator).host;
  });
}
