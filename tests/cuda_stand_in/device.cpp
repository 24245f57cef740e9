// What torch asks of a CUDA build in C++, and the relabelling of CPU memory that device.py needs.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex COUNT = 2;
thread_local DeviceIndex current = 0;

// A negative index is the host.
Device device_at(int index) { return index < 0 ? Device(c10::kCPU) : Device(c10::kCUDA, index); }

Stream only_stream(Device device) {
  return Stream(Stream::DEFAULT, device.has_index() ? device : device_at(current));
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return device_at(current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  // Every kernel has ended when it returns, so there is nothing to wait for.
  Stream getStream(Device device) const noexcept override { return only_stream(device); }
  Stream getDefaultStream(Device device) const override { return only_stream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  // These are not marked as overrides, since only some releases of torch have them.
  bool isStreamCapturing(const Stream&) const { return false; }
  void synchronizeDevice(const DeviceIndex) const {}
};

// Only a subclass may set a tensor's device.
struct Relabelled : c10::TensorImpl {
  static void set(c10::TensorImpl* tensor, Device device) { tensor->*(&Relabelled::device_opt_) = device; }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {

// torch looks it up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return COUNT; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {

int device_count() { return COUNT; }
int current_device() { return current; }
int exchange_device(int index) { return index < 0 ? index : Guard().exchangeDevice(device_at(index)).index(); }

void relabel_storage(c10::StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device_at(index));
}

void relabel_tensor(c10::TensorImpl* tensor, int index) {
  tensor->_change_backend_component_keys(device_at(index));
  Relabelled::set(tensor, device_at(index));
  if (tensor->has_storage()) relabel_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), index);
}

}
