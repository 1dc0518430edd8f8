// TF.js for bench_tfjs.py. Each line of input is one piece of work; each line of output, the seconds that it took.
const fs = require("fs");
const readline = require("readline");
const tf = require("@tensorflow/tfjs");
const { NodeFileSystem } = require("@tensorflow/tfjs-node/dist/io/file_system");

tf.enableProdMode();
let held = {};

const work = {
  // The handler has no way to list the weights without reading them.
  open: (path) => new NodeFileSystem(path).load(),
  async read(path) {
    const { weightData, weightSpecs } = await work.open(path);
    return tf.io.decodeWeights(weightData, weightSpecs);
  },
  async hold(path) {
    tf.dispose(held);
    held = await work.read(path);
  },
  async write(folder) {
    const { data, specs } = await tf.io.encodeWeights(held);
    await new NodeFileSystem(folder).save({ weightData: data, weightSpecs: specs });
    for (const path of [`${folder}/model.json`, `${folder}/weights.bin`, folder]) {
      const descriptor = fs.openSync(path);
      fs.fsyncSync(descriptor);
      fs.closeSync(descriptor);
    }
  },
};

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, path] = JSON.parse(line);
    const start = performance.now();
    let result = await work[name](path);
    const seconds = (performance.now() - start) / 1000;
    if (name === "read") tf.dispose(result);
    result = null;
    gc();
    console.log(seconds);
  }
})();
